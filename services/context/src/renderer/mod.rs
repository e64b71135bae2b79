//! Turns a conversation into a prompt, and new messages into what they add to one.
//!
//! The ids equal those of transformers' `apply_chat_template`, except where that would break the
//! prefix rule, lose content or let text become a control token. docs/topology.md lists the cases.
//!
//! `tokenizer.json` is the authority, as it is for `PreTrainedTokenizerFast`.

mod extend;

use std::sync::Arc;

use crate::draft::Draft;
use crate::encoder::Encoder;
use crate::grammar::Compiler;
use crate::habits::{Frame, Habits};
use crate::splice::{Mark, Splicer};
use crate::template::Template;
use crate::topology::ToolSet;
use crate::vocabulary::Vocabulary;
use crate::{
    Conversation, Day, Digest, Extension, Latches, LoadError, Message, ModelFiles, Place, Prompt,
    Role, Seam, Span, Token, ToolFormat,
};

const PIECE_BYTES: usize = 256 << 10;

/// Why a conversation has no prompt. Sending it again will not help.
#[derive(Debug, thiserror::Error)]
pub enum RenderError {
    /// There is nothing to answer.
    #[error("a conversation needs at least one message")]
    Empty,
    /// The template raised an exception, or passed its limit of steps or of output.
    #[error("the model's chat template refused the conversation: {0}")]
    Template(minijinja::Error),
    /// The tokenizer failed.
    #[error("the model's tokenizer refused the conversation: {0}")]
    Tokenizer(tokenizers::Error),
}

/// A model's template and tokenizer.
pub struct Renderer {
    template: Template,
    habits: Habits,
    is_incremental: bool,
    encoder: Encoder,
    pub(crate) vocabulary: Arc<Vocabulary>,
    pub(crate) compiler: Compiler,
    stop_tokens: Vec<Token>,
}

impl Renderer {
    /// Compiles the template, builds the tokenizer, and tries them out.
    pub fn new(files: &ModelFiles) -> Result<Self, LoadError> {
        let settings = files.settings()?;
        let template = Template::new(&settings.template, &settings.named_tokens)?;
        let tokenizer = tokenizers::from_str(&files.tokenizer_json)
            .map_err(|error| LoadError::file("tokenizer.json", error))?;

        let mut stop_tokens = settings.eos_ids;
        let eos_spelling = settings.named_tokens.get("eos_token");
        stop_tokens.extend(eos_spelling.and_then(|spelling| tokenizer.token_to_id(spelling)));
        stop_tokens.sort_unstable();
        stop_tokens.dedup();
        if stop_tokens.is_empty() {
            return Err(LoadError::NoStopToken);
        }

        let vocabulary = Arc::new(Vocabulary::new(&tokenizer));
        let encoder = Encoder::new(tokenizer, Arc::clone(&vocabulary))?;
        let habits = Habits::probe(&template, &encoder.controls);
        let compiler = Compiler::new(Arc::clone(&vocabulary), stop_tokens.clone());
        let mut renderer = Self {
            template,
            habits,
            is_incremental: true,
            encoder,
            vocabulary,
            compiler,
            stop_tokens,
        };
        renderer.is_incremental = renderer.extends_faithfully();
        Ok(renderer)
    }

    /// The prompt for the reply that follows `conversation`.
    pub fn render(&self, conversation: &Conversation) -> Result<Prompt, RenderError> {
        let Conversation { system, tools, messages, latches } = conversation;
        let latches = Latches { day: Some(latches.day.unwrap_or_else(Day::today)), ..*latches };
        let start = Seam { message_count: 0, latches, cue_start: Some(0), last_span_end: 0 };

        let mut draft = self.draft();
        draft.opening(system, tools);
        self.add_messages(&mut draft, &start, messages);
        if draft.input.turns.is_empty() {
            return Err(RenderError::Empty);
        }
        let output = self.template.render(&draft.input, latches).map_err(RenderError::Template)?;

        let tools = Arc::new(ToolSet::new(tools));
        let sections = system.iter().enumerate();
        let mut opening: Vec<_> =
            sections.map(|(index, section)| (Place::Section(index), section.digest())).collect();
        opening.extend((!tools.is_empty()).then(|| (Place::Tools, tools.digest())));
        let Extension { tokens, spans, seam, .. } =
            self.encode(&start, &draft, &output, opening, messages)?;
        Ok(Prompt { tokens, spans, tools, seam })
    }

    /// Appends `text` to a prompt, for the answer to go on from. A thought that the prompt has opened
    /// is closed first.
    pub fn prefill(
        &self,
        tokens: &mut Vec<Token>,
        text: &str,
        latches: Latches,
    ) -> Result<(), RenderError> {
        if self.starts_in_thinking(latches) {
            self.encoder.encode("</think>\n\n", tokens).map_err(RenderError::Tokenizer)?;
        }
        self.append(tokens, text)
    }

    /// Appends the ids of `text`, none of which is a control token.
    pub fn append(&self, tokens: &mut Vec<Token>, text: &str) -> Result<(), RenderError> {
        let escaped = self.encoder.controls.escape(text);
        self.encoder.encode(&escaped, tokens).map_err(RenderError::Tokenizer)
    }

    /// The tokens in each piece of `text`. A cut between pieces may add a few, and bounds the memory
    /// that the tokenizer takes.
    pub fn count_by_piece(
        &self,
        mut text: &str,
    ) -> impl Iterator<Item = Result<usize, RenderError>> {
        std::iter::from_fn(move || {
            let (piece, rest) = text.split_at(text.floor_char_boundary(PIECE_BYTES));
            text = rest;
            let mut tokens = Vec::new();
            (!piece.is_empty()).then(|| self.append(&mut tokens, piece).map(|()| tokens.len()))
        })
    }

    /// How the model writes a tool call.
    pub fn tool_format(&self) -> ToolFormat {
        self.habits.tool_format
    }

    /// Whether the model may reason between `<think>` tags.
    pub fn thinks(&self) -> bool {
        self.template.thinks
    }

    /// Whether a prompt ends inside `<think>`, so that a reply has only the closing tag.
    pub fn starts_in_thinking(&self, latches: Latches) -> bool {
        self.habits.frame(latches).is_some_and(|frame| frame.cue.trim_end().ends_with("<think>"))
    }

    /// Whether `reply` breaks the prefix rule: it has thinking, and the template never shows any.
    pub fn rewrites(&self, reply: &Message) -> bool {
        self.thinks() && !self.habits.shows_thinking && !reply.thinking().is_empty()
    }

    /// Whether the template writes the day into the prompt.
    pub fn uses_date(&self) -> bool {
        self.template.uses_date
    }

    /// The tokens with which the model ends its turn.
    pub fn stop_tokens(&self) -> &[Token] {
        &self.stop_tokens
    }

    /// What `token` spells, which may be part of a character. Empty for an unknown id.
    pub fn token_bytes(&self, token: Token) -> &[u8] {
        self.vocabulary.spelling(token)
    }

    fn draft(&self) -> Draft<'_> {
        Draft::new(&self.encoder.controls, &self.habits)
    }

    fn add_messages<'a>(&'a self, draft: &mut Draft<'a>, after: &Seam, messages: &'a [Message]) {
        for (index, message) in (after.message_count..).zip(messages) {
            let place = Place::Message(index);
            if message.role != Role::Assistant {
                draft.request(message, place);
            } else if let Some(ids) = self.own_ids(message) {
                draft.fixed_reply(Mark::Generated(ids), place);
            } else if let Some(text) = self.with_its_thinking(message, place, after.latches) {
                draft.fixed_reply(Mark::Written(text), place);
            } else {
                draft.reply(message, place);
            }
            draft.notices(&message.notices, place);
        }
    }

    fn own_ids<'a>(&self, reply: &'a Message) -> Option<&'a [Token]> {
        let generated = reply.generated.as_ref()?;
        (generated.meaning == reply.digest() && !self.rewrites(reply)).then_some(&generated.tokens)
    }

    /// Makes ids of the template's `output` for `opening` and `messages`, which come `after` a seam.
    fn encode(
        &self,
        after: &Seam,
        draft: &Draft<'_>,
        output: &str,
        opening: Vec<(Place, Digest)>,
        messages: &[Message],
    ) -> Result<Extension, RenderError> {
        let keep = after.cue_start.unwrap_or_default();
        let frame = self.habits.frame(after.latches);
        let splicer = Splicer::new(&self.encoder, frame, &draft.marks);
        let (tokens, ends) =
            splicer.run(output, &self.stop_tokens).map_err(RenderError::Tokenizer)?;

        let places = (after.message_count..).map(Place::Message);
        let parts = opening.into_iter().chain(places.zip(messages.iter().map(Message::digest)));
        let mut last_span_end = after.last_span_end;
        let mut spans = Vec::new();
        for (place, digest) in parts {
            let end = ends.get(&place).map_or(last_span_end, |end| keep + end);
            spans.push(Span { place, digest, end });
            last_span_end = last_span_end.max(end);
        }
        spans.sort_by_key(|span| span.end);

        // Templates write a reply that comes last in ways of their own.
        let awaits_reply = messages.last().is_some_and(|last| last.role != Role::Assistant);
        let cue_start =
            frame.filter(|_| awaits_reply).and_then(|frame| self.cue_start(frame, &tokens));
        let seam = Seam {
            message_count: after.message_count + messages.len(),
            latches: after.latches,
            cue_start: cue_start.map(|start| keep + start),
            last_span_end,
        };
        Ok(Extension { keep, tokens, spans, seam })
    }

    fn cue_start(&self, frame: &Frame, tokens: &[Token]) -> Option<usize> {
        let mut cue = Vec::new();
        self.encoder.encode(&frame.cue, &mut cue).ok()?;
        tokens.strip_suffix(cue.as_slice()).map(<[Token]>::len)
    }
}
