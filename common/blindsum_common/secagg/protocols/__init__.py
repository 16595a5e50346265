"""The protocols that hide each site's vector in a sum."""
