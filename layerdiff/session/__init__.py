"""One comparison's model, inputs and sides, unchanged once opened; and observing them."""
