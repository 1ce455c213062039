// Submits the prompts that teamlog's relay returns. See infra/prompt_mailbox.py.
async function submitPrompts($) {
  let report = {};
  let retryDelayMs = 50;
  for (;;) {
    let offer;
    try {
      const reply = await $.mcp.call("team_orchestrator", "_next_prompt", report, { asApp: true });
      offer = JSON.parse(reply.content[0].text);
    } catch {
      await $.clock.sleep(retryDelayMs); // the relay is not connected
      retryDelayMs = Math.min(retryDelayMs * 1.5, 5000);
      continue;
    }
    try {
      const result = await $.prompt.submit(offer.prompt);
      report = result.drop === undefined ? {} : { refused: offer.position };
    } catch {
      report = { refused: offer.position };
    }
  }
}

let isRunning = false;

export function register(on) {
  on("session.start", ($, event, next) => {
    // A pending call would keep `claude -p` from exiting.
    if (event.isInteractive && !isRunning) {
      isRunning = true;
      void submitPrompts($);
    }
    return next(event);
  });
}
