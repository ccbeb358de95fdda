"""All that runs inside a training job. It imports neither polars nor Textual."""
