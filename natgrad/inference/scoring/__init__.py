"""Maximum likelihood by Fisher scoring, for models of up to 10,000 parameters.

`fisher_scoring` runs the other modules in this order:

| module | job |
|---|---|
| `observations`, `tables` | check the data, and name the parameters |
| `problem` | the loss, its gradient and the information, in float64 |
| `iteration`, `least_absolute` | find the maximum |
| `dispersion`, `sandwich` | estimate the likelihood's scale, and the robust covariance |
| `fit` | the result, with its tests and predictions |
"""
