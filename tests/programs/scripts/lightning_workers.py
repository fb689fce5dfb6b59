import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(1024, 4096), torch.nn.Linear(4096, 10))

    def training_step(self, batch, index):
        inputs, labels = batch
        assert inputs.is_cuda
        loss = torch.nn.functional.cross_entropy(self.net(inputs), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


data = TensorDataset(torch.randn(4096, 1024), torch.randint(10, (4096,)))
loader = DataLoader(data, batch_size=256, num_workers=2, pin_memory=True, persistent_workers=True)
lightning.Trainer(accelerator="gpu", precision="16-mixed", max_epochs=99).fit(Classifier(), loader)
