"""FASTA in, result files out."""
