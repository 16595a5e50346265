"""What an administrator's commands do to a site's folder."""
