// A chat's messages, from its turns.
//
// A turn is {prompt, files, options, lanes}. It has a lane for each adapter that was asked, and a lane lists that
// adapter's answers: one, and one more after each round of tool results.

function userMessage({prompt, files}) {
  if (!files.length) return {role: "user", content: prompt};
  const images = files.map(({url}) => ({type: "image_url", image_url: {url}}));
  return {role: "user", content: [...images, ...(prompt ? [{type: "text", text: prompt}] : [])]};
}

function answerMessages({predictions: [prediction], results, error}) {
  const {text, reasoning_content, tool_calls} = prediction ?? {};
  const message = {role: "assistant", content: text, reasoning_content};
  if (!results) return !error && text?.trim() ? [message] : [];
  const replies = tool_calls.map((call, index) => (
    {role: "tool", tool_call_id: call.id, name: call.function.name, content: results[index]}));
  return [{...message, tool_calls}, ...replies];
}

// A lane that was opened later shares the first one's past.
const turnMessages = (turn, lane) => [userMessage(turn), ...(turn.lanes[lane] ?? turn.lanes[0]).flatMap(answerMessages)];

// The last turn is the one to be answered. An earlier one that ended in no text is left out: a model that sees
// an empty answer writes more of them.
export function messagesFor(turns, lane, system) {
  const past = turns.slice(0, -1).map(turn => turnMessages(turn, lane)).filter(each => each.at(-1).role === "assistant");
  return [...(system ? [{role: "system", content: system}] : []), ...past.flat(), ...turnMessages(turns.at(-1), lane)];
}
