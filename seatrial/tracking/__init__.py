"""Results and live metrics go to MLflow. No other package imports it."""
