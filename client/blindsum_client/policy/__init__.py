"""What a site's administrator allows: rules, approvals, hours and confirmed peers."""
