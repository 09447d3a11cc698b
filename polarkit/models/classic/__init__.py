"""What the kinds that need no neural network are built from: n-grams, logistic regression and trees."""
