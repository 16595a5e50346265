"""What a site's administrator can check and change, as the `client` commands show it."""
