"""From Canonical to Circle, by way of TFLite's rules."""
