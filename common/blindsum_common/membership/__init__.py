"""Who belongs to a federation: identities, invites, and the peers that a site has confirmed."""
