method: vat
epsilon: {low: 0.25, high: 8, log: true}  # small is gradient-like, large is sign-like
xi: {low: 0.05/255, high: 4/255, log: true}  # the most that a pixel changes
