"""What the functions of kgen.ops are made with."""
