"""--model auto: choosing, training and combining models within a time limit."""
