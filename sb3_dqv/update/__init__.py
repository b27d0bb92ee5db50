"""One gradient update, made fast. Nothing here knows an algorithm: the targets are passed in."""
