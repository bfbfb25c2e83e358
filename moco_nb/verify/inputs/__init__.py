"""Makes the inputs on which two models are compared: given samples, or seeded random ones."""
