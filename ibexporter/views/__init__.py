"""What people see, in a terminal or on a page. Nothing here decides anything."""
