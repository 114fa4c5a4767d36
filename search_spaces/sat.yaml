method: sat
epsilon: {low: 0.05, high: 1, log: true}  # pixels
