"""Unprompted work: thinking passes, follow-ups, routines, acts, and the trust that limits them."""
