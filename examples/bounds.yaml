# For `flawline optimize --bounds` and `flawline study --bounds`. Every key may be left out.
population: 100
max_length: 7

# By name or id. Each lies within the operator's own range.
bounds:
  binarize:
    level: [80, 140]
  33:
    radius: [1, 5]
  low_pass:
    cutoff: [0.05, 0.25]
