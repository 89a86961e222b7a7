"""Your own Hydra app, with lit_prefetch's config groups. Try: hydra_app.py sampler=multi_fold"""

import hydra
import lightning as L
from hydra.utils import instantiate

from lit_prefetch.app.model import ConvNet


@hydra.main(".", "hydra_app", version_base="1.3")
def main(config):
    trainer = L.Trainer(max_epochs=config.epochs, callbacks=[instantiate(config.callback)])
    trainer.fit(ConvNet(num_classes=4), instantiate(config.data))


if __name__ == "__main__":
    main()
