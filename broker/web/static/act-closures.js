// Pausing, draining, resuming, and downtimes.

import { call } from "./api.js";
import { at, gist, inWords, showChange } from "./changes.js";
import { checkbox, everyField, input, lastsField, reasonField, select, timeField, timeOf } from "./forms.js";

const RUNNING = {
  "": "Leave them",
  retire: "Retire them: glideins finish their payloads, and start none",
  running: "Remove them too, and held ones",
};

const change = (target, title, action) => ({
  title,
  verb: title,
  on: inWords(target),
  gist,
  show: showChange,
  ...action,
});

export const pause = (target) =>
  change(target, "Pause", {
    about: "Stops submission. Pilots stay in their queues.",
    fields: () => [lastsField("good"), reasonField()],
    eager: true,
    send: (values, { dry_run }) => call("POST /pause", { ...target, dry_run }, values),
  });

export const drain = (target) =>
  change(target, "Drain", {
    about: "Stops submission, and removes idle pilots for as long as it stands.",
    fields: (_, { started }) => [
      select("Running pilots", "started", RUNNING, { wide: true }),
      lastsField("good"),
      started === "retire" && [
        input("Deadline after", "after", { placeholder: "no deadline", hint: "What still runs then is removed" }),
        timeField("Or deadline at", "at"),
      ],
      reasonField(),
    ],
    danger: true,
    eager: true,
    send({ started, after, at, ttl, reason }, { dry_run }) {
      if (after && at) throw new Error("give the deadline as a duration or as a time, not both");
      const body = {
        running: started === "running",
        retire: started === "retire",
        deadline: after ?? timeOf(at),
        ttl,
        reason,
      };
      return call("POST /drain", { ...target, dry_run }, body);
    },
  });

export const resume = (target) =>
  change(target, "Resume", {
    about: "Lifts the pauses, drains and begun downtimes of exactly these scopes.",
    fields: reasonField,
    eager: true,
    send: (values, { dry_run }) => call("POST /resume", { ...target, dry_run }, values),
    show: (reply) => showChange(reply, { stillClosed: true }),
  });

export const downtime = (target) =>
  change(target, "Schedule a downtime", {
    about: "Stops submission between two times, or at the same hours again and again. It removes no pilot.",
    fields: () => [
      timeField("Start", "start", "Empty: now"),
      timeField("End", "until", "Empty: no end"),
      input("Or length", "ttl", { hint: "30m, 2h, 1d" }),
      everyField(),
      checkbox("Drain ahead: send no pilot that would run into it, and retire glideins", "drain_ahead"),
      reasonField(),
    ],
    verb: "Schedule",
    send({ start, until, drain_ahead, ...terms }, { dry_run }) {
      const body = { start: timeOf(start), until: timeOf(until), drain_ahead: Boolean(drain_ahead), ...terms };
      return call("POST /downtime", { ...target, dry_run }, body);
    },
  });

export const cancelDowntimes = (target, start) =>
  change(target, start ? "Cancel one downtime" : "Cancel all downtimes", {
    about: "A downtime that the configuration gives ends only by an edit.",
    fields: reasonField,
    verb: start ? "Lift it" : "Lift them",
    eager: true,
    send: (values, { dry_run }) => call("DELETE /downtime", { ...target, ...values, start, dry_run }),
  });

export const lift = ({ kind, scope, start }) =>
  kind === "downtime" ? cancelDowntimes(at(scope), start) : resume(at(scope));
