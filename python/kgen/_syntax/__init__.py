"""What torch must know of an op before it runs, worked out from the op's text."""
