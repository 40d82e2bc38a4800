"""Making and measuring models. Inference never imports this package."""
