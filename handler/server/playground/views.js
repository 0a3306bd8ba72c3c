// What the page asks for under each task, and how a turn becomes a request.
//
// A view has a `hint` for the empty page, and may have:
//   placeholder   for the prompt
//   attaches      "image" or "audio"; with `fileOnly`, there is no prompt
//   fields        the fields that it shows or hides, whatever the task's options say
//   instances     (turn, options) => the request's instances, where they are not one prompt with its options

import {messagesFor} from "./chat.js";
import {lines} from "./fields.js";

const chat = served => ({
  hint: "Say something to start a chat.",
  placeholder: "Message",
  attaches: served.image_input ? "image" : undefined,
});

function classifier({features, labels}) {
  const reranks = features.includes("rerank"), zeroShot = features.includes("zero-shot");
  return {
    hint: "Give the model a text, and see its score for each label.",
    placeholder: "Text",
    ...(zeroShot && {hint: "Give a text and labels of your own, and see how well each fits."}),
    ...(reranks && labels.length === 1 && {
      hint: "Give a query and some documents, and see them ranked. Without documents, the text alone is scored.",
      placeholder: "Query",
    }),
    fields: {documents: reranks, candidate_labels: zeroShot, multi_label: zeroShot},
    instances: ({prompt}, {documents, ...options}) => (
      documents?.map(document => ({prompt: document, query: prompt, ...options})) ?? [{prompt, ...options}]),
  };
}

const ofFile = hint => ({media}) => ({
  hint,
  attaches: media,
  fileOnly: true,
  instances: ({files: [file]}, options) => [{[media]: file.url, ...options}],
});

const VIEWS = {
  "text-generation": served => (served.chat ? chat(served) : {hint: "Write the start of a text, and the model goes on with it."}),
  "seq2seq": () => ({hint: "Give the model a text to translate, summarize or answer."}),
  "text-to-image": () => ({hint: "Describe an image."}),
  "text-classification": classifier,
  "token-classification": () => ({hint: "Give the model a text, and see its entities marked.", placeholder: "Text"}),
  "question-answering": () => ({
    hint: "Give a passage and a question, and see the answer marked in it.",
    placeholder: "Question",
    instances: ({prompt}, options) => [{question: prompt, ...options}],
  }),
  "embedding": served => ({
    hint: "Give a text to see its vector, or one on each line to see how close they are to the first.",
    placeholder: "One text on each line",
    fields: {prompt_name: served.prompt_names?.length > 0},
    instances: ({prompt}, options) => lines(prompt).map(line => ({prompt: line, ...options})),
  }),
  "image-classification": ofFile("Attach an image, and see the likeliest labels."),
  "automatic-speech-recognition": served => ({
    ...ofFile("Attach a recording, and read what is said.")(served),
    fields: {language: served.languages?.length > 0, timestamps: Boolean(served.timestamps), temperature: false},
  }),
};

// A task of another package may have any name, a built-in's too.
export function viewOf(served) {
  const builtIn = served.output && VIEWS[served.task];
  if (builtIn) return builtIn(served);
  if (served.chat) return chat(served);
  return served.media ? ofFile("Attach a file.")(served) : {hint: "Give the model a prompt."};
}

// The request that answers the last turn in one lane.
export function requestFor(served, turns, lane, adapter) {
  const turn = turns.at(-1), {system, ...options} = {...turn.options, adapter};
  if (served.output === "text") options.stream = true;
  const messages = served.chat ? messagesFor(turns, lane, system) : [];
  const instances = served.chat ? [{messages, ...options}]
    : viewOf(served).instances?.(turn, options) ?? [{prompt: turn.prompt, ...options}];
  return {
    // Model Garden's dialect has no scores, seeds or token counts.
    route: served.dialect === "garden" ? "predict/native" : "predict",
    body: {instances},
    hasHistory: messages.some(({role}) => role === "assistant"),
  };
}
