"""The public function and the model class of each estimator."""
