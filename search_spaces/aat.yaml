method: aat
epsilon: {low: 0.05/255, high: 4/255, log: true}  # the most that a pixel changes
