"""IntriUAP: one data-free perturbation that fools a classifier on most images."""
