"""Every private name of another library that the package uses, and every patch, in a file for each user."""
