"""Watches: read a number or a text on a schedule, and alert the owner to a notable reading."""
