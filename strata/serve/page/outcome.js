// The words under an answer: how far it is, how it ended, and its figures.

import { counted, number, percent } from "./dom.js";

const ESTIMATE_AFTER_MS = 2000;

/** For an answer that has no text yet. */
export function progressText(progress) {
  if (!progress) return "Sending…";
  const { total, cache, processed, time_ms: elapsed } = progress;
  if (!processed) return `Reading ${counted(total, "token")}…`;
  const text = `Reading ${counted(total, "token")}: ${percent(processed / total)}`;
  if (elapsed < ESTIMATE_AFTER_MS || processed <= cache || processed === total) return text;
  return `${text}, about ${duration((elapsed * (total - processed)) / (processed - cache))} left`;
}

export function duration(milliseconds) {
  const seconds = Math.max(Math.round(milliseconds / 1000), 1);
  return seconds < 100 ? counted(seconds, "second") : counted(Math.round(seconds / 60), "minute");
}

/** Why an answer is not whole, and what the user can do: `{text, offers, isProblem}`. Null for a whole one. */
export function endingOf(message, isFirst) {
  const hasText = Boolean(message.content || message.reasoning);
  const offers = hasText ? ["continue", "retry"] : ["retry"];
  const larger = "or start the server with a larger --max-context.";
  switch (message.ending) {
    case null:
      return { text: "This answer is unfinished.", offers };
    case "stopped":
      return { text: hasText ? "Stopped." : "Stopped before the answer began.", offers };
    case "limit":
      return { text: "The answer reached its token limit.", offers };
    case "failed":
      return { text: message.error, offers, isProblem: true };
    case "full":
      return { text: `This chat has filled the model’s context. Start a new one, ${larger}`, offers: ["new"] };
    case "overflow": {
      const room = `the model’s context of ${number(message.context)} must hold the answer too`;
      const sizes = `${counted(message.used, "token")}, and ${room}`;
      return isFirst
        ? { text: `This message takes ${sizes}. Shorten it, ${larger}`, offers: ["retry"], isProblem: true }
        : { text: `This chat takes ${sizes}. Start a new one, ${larger}`, offers: ["move", "retry"], isProblem: true };
    }
    default:
      return hasText ? null : { text: "The model gave an empty answer.", offers };
  }
}

/** A summary, and the rest as rows of a name and a value. */
export function figuresOf({ timings, seed, model }) {
  const rate = (perSecond) => (perSecond ? `${number(perSecond, perSecond < 100 ? 1 : 0)} tokens/s` : null);
  const { cache_n: reused, prompt_n: read, draft_n: drafts, draft_n_accepted: accepted } = timings;
  const summary = [counted(timings.predicted_n, "token"), rate(timings.predicted_per_second)];
  const rows = [
    ["Model", model],
    ["Seed", seed],
    ["Prompt", `${counted(read, "token")} read, and ${number(reused)} reused from the cache`],
    ["Reading speed", rate(timings.prompt_per_second)],
    ["Drafts", drafts && `${number(accepted)} of ${number(drafts)} accepted`],
  ];
  return { summary: summary.filter(Boolean).join(" · "), rows: rows.filter(([, value]) => value) };
}
