import json
import os

TUNE = dict(
    bd=0.03, wt=1, dt=2, wroom=0.8, droom=0.3, wa=3.0, dk=1024, dkt=256, wk=64, wv=4, gk=256, gp=128, gm=32, R=8
)
TUNE.update(json.loads(os.environ.get("TUNE", "{}")))
