"""Database and file utilities shared by the apps."""
