"""Every record that crosses from one package to another. Nothing here does I/O."""
