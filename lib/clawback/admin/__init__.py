"""Operations on an installation as a whole."""
