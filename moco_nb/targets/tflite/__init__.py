"""From Canonical to TFLite's built-in operators, which Circle has too."""
