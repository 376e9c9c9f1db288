"""The kernel, and one folder for each kind of actor that runs on it."""
