"""Skill proposals, and the repeated work that is their evidence. Nothing here builds a skill."""
