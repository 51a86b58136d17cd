"""Runs a `Generator`'s requests to their end."""

import dataclasses

import torch


def finished(generator, updates=()):
    """Returns each request's updates, these earlier ones included, joined into one."""
    updates, results = list(updates), {}
    while generator.pending:
        updates += generator.step()
    for update in updates:
        if old := results.get(update.request_id):
            assert old.finish_reason is None and update.prompt_logprobs is None
            update = dataclasses.replace(
                old,
                token_ids=old.token_ids + update.token_ids,
                logprobs=torch.cat([old.logprobs, update.logprobs]),
                top_logprobs=old.top_logprobs and old.top_logprobs + update.top_logprobs,
                finish_reason=update.finish_reason,
                error=update.error,
            )
        results[update.request_id] = update
    return results


@torch.no_grad()
def logits_for(model, prompt, tokens):
    """Returns the logits that each of these new tokens follows, from one pass of the model's own forward."""
    return model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
