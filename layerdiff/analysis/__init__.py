"""The method. Everything here returns reports and never prints."""
