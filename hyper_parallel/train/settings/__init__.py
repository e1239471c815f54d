"""This package has the base class and value types of config sections, and the YAML parser."""
