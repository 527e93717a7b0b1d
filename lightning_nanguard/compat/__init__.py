"""Every private name of torch and Lightning that the package uses."""
