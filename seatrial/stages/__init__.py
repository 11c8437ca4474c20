"""One package a stage. A stage is a plain function: it needs no Prefect and no MLflow."""
