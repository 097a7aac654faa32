"""What a compiled model's memory holds, and whether a case fits."""
