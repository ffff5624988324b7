"""Each objective, from each sequence alone in float64. It shares no code with the package."""

import torch

from tests.reference import next_token_logprobs, trained


def responses(model, row):
    """The log-probabilities of each response's tokens."""
    if "prompt_ids" in row:
        return [next_token_logprobs(model, row["prompt_ids"] + ids)[-len(ids) :] for ids in row["response_ids"]]
    sides = ("", "rejected_")
    return [next_token_logprobs(model, row[f"{side}input_ids"])[trained(row[f"{side}labels"])] for side in sides]


def dpo(model, other, rows, dpo_beta=0.1, dpo_loss_type="sigmoid", dpo_label_smoothing=0.0, dpo_nll_weight=0.0):
    total, reduce = 0, torch.mean if dpo_loss_type == "ipo" else torch.sum
    for row in rows:
        (chosen, rejected), (old_chosen, old_rejected) = responses(model, row), responses(other, row)
        h = reduce(chosen - old_chosen) - reduce(rejected - old_rejected)
        agrees = torch.sigmoid(dpo_beta * h)
        losses = {
            "sigmoid": -(1 - dpo_label_smoothing) * agrees.log() - dpo_label_smoothing * (1 - agrees).log(),
            "hinge": torch.clamp(1 - dpo_beta * h, min=0),
            "ipo": (h - 0.5 / dpo_beta) ** 2,
        }
        total = total + losses[dpo_loss_type] - dpo_nll_weight * chosen.mean()
    return total / len(rows)


def simpo(model, other, rows, simpo_beta=2.0, simpo_gamma=0.5):
    margins = torch.stack([chosen.mean() - rejected.mean() for chosen, rejected in (responses(model, r) for r in rows)])
    return -torch.sigmoid(simpo_beta * margins - simpo_gamma).log().mean()


def listwise(model, other, rows):
    """The cross-entropy between the softmaxes of a group's scores and of its mean log-ratios."""
    total = 0
    for row in rows:
        pairs = zip(responses(model, row), responses(other, row), strict=True)
        rewards = torch.stack([(new - old).mean() for new, old in pairs])
        total = total - (torch.tensor(row["scores"]).softmax(0) * rewards.log_softmax(0)).sum()
    return total / len(rows)


def distill(model, other, rows, distill_alpha=0.5, distill_temperature=1.0, distill_divergence="forward_kl"):
    losses = []
    for row in rows:
        ids, kept = torch.tensor(row["input_ids"]), trained(row["labels"])
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1][kept].double()
        q = (logits / distill_temperature).softmax(1)
        if other is None:
            p = (torch.tensor(row["teacher_logprobs"])[1:][kept] / distill_temperature).softmax(1)
            q = q.gather(1, torch.tensor(row["teacher_token_ids"])[1:][kept])
        else:
            p = (other(input_ids=ids[None], use_cache=False).logits[0, :-1][kept] / distill_temperature).softmax(1)
        pairs = {"forward_kl": [(p, q)], "reverse_kl": [(q, p)], "jsd": [(p, (p + q) / 2), (q, (p + q) / 2)]}
        divergence = torch.stack([(a * (a / b).log()).sum(1) for a, b in pairs[distill_divergence]]).mean(0)
        nll = -logits.log_softmax(1).gather(1, ids[1:][kept, None])[:, 0]
        losses.append((1 - distill_alpha) * nll + distill_alpha * distill_temperature**2 * divergence)
    return torch.cat(losses).mean()
