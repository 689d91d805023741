import json
import os
import types

T = types.SimpleNamespace(
    s1=100,
    s2=300,
    est=(5, 10, 10),
    inv=(10, 20, 40),
    ema=0.2,
    part=1,
    d0=1.0,
    floor=1e-3,
    cap=1.0,
    lm=0.95**5,
    lo=0.25,
    hi=0.75,
    every=5,
    mom=1.0,
)
vars(T).update(json.loads(os.environ.get("NG", "{}")))
