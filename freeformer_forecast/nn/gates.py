"""A layer with which each window switches parts of its forecast on."""

from torch import Tensor, nn

# Adam moves every weight at about one pace, and a gate multiplies a whole forecast.
GATE_GAIN = 0.3


class Gate(nn.Linear):
    """Starts shut. Maps the head's hidden layer to one factor for each part."""

    def reset_parameters(self) -> None:
        for weight in self.parameters():
            nn.init.zeros_(weight)

    def forward(self, input: Tensor) -> Tensor:
        return GATE_GAIN * super().forward(input)
