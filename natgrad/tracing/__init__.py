"""Where each parameter is used. This is the only code that reads a jaxpr, and it knows no Fisher."""
