"""Complete programs that use jaxblock."""
