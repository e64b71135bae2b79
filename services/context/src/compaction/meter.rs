//! Counts a view's tokens without rendering it. Each message is tokenized once, and what the
//! template puts around it is measured once for a view.

use std::borrow::Cow;

use serde_json::json;

use super::preview::head_and_tail;
use super::view::Item;
use super::{PartAt, View};
use crate::topology::Notice;
use crate::{
    Conversation, Message, Part, Renderer, Role, ToolCall, ToolFormat, ToolResult, python_json,
    wording,
};

/// Text of more bytes than this for each token of the window cannot fit, and is not tokenized.
const HOPELESS_BYTES_PER_TOKEN: usize = 32;
const TYPICAL_BYTES_PER_TOKEN: usize = 4;
/// An allowance for the sentences around a notice.
const NOTICE_TOKENS: usize = 16;
/// And for the backslash that a respelled marker gets, which may also split a token.
const MARKER_TOKENS: usize = 2;

#[derive(Clone, Copy)]
pub(super) struct Meter<'a> {
    renderer: &'a Renderer,
    window_tokens: usize,
}

/// The tokens that a template adds.
#[derive(Clone, Copy, Debug)]
pub(super) struct Framing {
    /// With the system prompt, the tools and the cue for a reply.
    pub opening: usize,
    message: usize,
    call: usize,
    result: usize,
}

#[derive(Clone, Debug)]
pub(super) struct Size {
    /// The tokens in each part's own text.
    pub parts: Vec<usize>,
    pub total: usize,
}

impl<'a> Meter<'a> {
    pub fn new(renderer: &'a Renderer, window_tokens: usize) -> Self {
        Self { renderer, window_tokens }
    }

    pub fn view(&self, view: &View) -> usize {
        self.framing(view).opening + self.recap(view) + self.between(view, view.start(), view.len())
    }

    /// The length of the rendered prompt. What the template refuses is left for the turn to report.
    pub fn exactly(&self, view: &View) -> usize {
        let estimate = self.view(view);
        if estimate > 4 * self.window_tokens {
            return estimate;
        }
        self.renderer.render(&view.conversation()).map_or(estimate, |prompt| prompt.tokens.len())
    }

    pub fn recap(&self, view: &View) -> usize {
        let Message { notices, .. } = &view.recap.message;
        let is_empty = view.recap.message.text_bytes() == 0 && notices.is_empty();
        if is_empty { 0 } else { self.size(view, &view.recap).total }
    }

    pub fn between(&self, view: &View, from: usize, until: usize) -> usize {
        (from..until).map(|index| self.size(view, view.item(index)).total).sum()
    }

    pub fn part(&self, view: &View, at: PartAt) -> usize {
        self.size(view, view.item(at.message)).parts[at.part]
    }

    pub fn text(&self, text: &str) -> usize {
        let is_hopeless = text.len() > HOPELESS_BYTES_PER_TOKEN * self.window_tokens;
        let count = || self.renderer.count_by_piece(text).sum::<Result<_, _>>().ok();
        (!is_hopeless).then(count).flatten().unwrap_or(text.len() / TYPICAL_BYTES_PER_TOKEN)
    }

    /// `text`, or as much of its head and tail as `most_tokens` hold.
    pub fn cut<'t>(&self, text: &'t str, most_tokens: usize) -> Cow<'t, str> {
        self.cut_with(text, most_tokens, |characters| head_and_tail(text, characters, usize::MAX))
    }

    /// As [`cut`](Self::cut), but `shorten` does the cutting. It must give at most the number of
    /// characters that it is asked for.
    pub fn cut_with<'t>(
        &self,
        text: &'t str,
        most_tokens: usize,
        shorten: impl Fn(usize) -> String,
    ) -> Cow<'t, str> {
        let mut shown = Cow::Borrowed(text);
        loop {
            let tokens = self.text(&shown);
            if tokens <= most_tokens || shown.is_empty() {
                return shown;
            }
            shown = shorten(shown.chars().count() * most_tokens / tokens).into();
        }
    }

    pub fn framing(&self, view: &View) -> Framing {
        *view.opening.framing.get_or_init(|| self.measure(&view.opening.conversation))
    }

    fn size<'v>(&self, view: &View, item: &'v Item) -> &'v Size {
        item.size.get_or_init(|| {
            let (message, framing) = (&item.message, self.framing(view));
            let (parts, frames): (Vec<_>, Vec<_>) = (message.parts.iter())
                .map(|part| match part {
                    Part::Text(text) | Part::Thinking(text) => (self.text(text), 0),
                    Part::Call(call) => (self.call(call), framing.call),
                    Part::Result(result) => {
                        (self.text(&result.text), framing.result + self.added_to(result))
                    }
                })
                .unzip();
            let content = match &message.generated {
                Some(generated) if !self.renderer.rewrites(message) => generated.tokens.len(),
                _ => parts.iter().chain(&frames).sum(),
            };
            let notices: usize = message.notices.iter().map(|notice| self.notice(notice)).sum();
            Size { parts, total: framing.message + content + notices }
        })
    }

    fn call(&self, call: &ToolCall) -> usize {
        self.text(&call.name) + self.text(&python_json(&call.arguments, None).unwrap_or_default())
    }

    /// What rendering adds to a result's own text.
    fn added_to(&self, result: &ToolResult) -> usize {
        let is_plain = self.renderer.tool_format() == ToolFormat::Plain;
        let markers = if is_plain { wording::count_markers(&result.text) } else { 0 };
        MARKER_TOKENS * markers + if result.is_error { self.text(wording::FAILURE) } else { 0 }
    }

    fn notice(&self, notice: &Notice) -> usize {
        let text = match notice {
            Notice::Section { text, .. } | Notice::Attachment { text, .. } => self.text(text),
            Notice::Tools { .. } | Notice::Date(_) => self.text(&json!(notice).to_string()),
        };
        NOTICE_TOKENS + text
    }

    fn measure(&self, opening: &Conversation) -> Framing {
        let length = |base: &Conversation, messages: &[&Message]| {
            let messages = messages.iter().copied().cloned().collect();
            let conversation = Conversation { messages, ..base.clone() };
            let bytes = conversation.text_bytes();
            let fits = bytes <= HOPELESS_BYTES_PER_TOKEN * self.window_tokens;
            let prompt = fits.then(|| self.renderer.render(&conversation).ok()).flatten();
            prompt.map_or(bytes / TYPICAL_BYTES_PER_TOKEN, |prompt| prompt.tokens.len())
        };
        let call = ToolCall { id: String::new(), name: "a".into(), arguments: json!({}) };
        let result = ToolResult { text: "a".into(), ..ToolResult::default() };
        let (word_tokens, call_tokens) = (self.text("a"), self.call(&call));
        let (question, answer) =
            (Message::new(Role::User, "a"), Message::new(Role::Assistant, "a"));
        let call = Message::with_parts(Role::Assistant, vec![Part::Call(call)]);
        let result = Message::with_parts(Role::Tool, vec![Part::Result(result)]);

        let bare = Conversation { latches: opening.latches, ..Conversation::default() };
        let one = length(&bare, &[&question]);
        let plain = length(&bare, &[&question, &answer, &question]);
        let called = length(&bare, &[&question, &call, &question]);
        let answered = length(&bare, &[&question, &call, &result]);
        let message = plain.saturating_sub(one + 2 * word_tokens).div_ceil(2);
        Framing {
            opening: length(opening, &[&question]).saturating_sub(message + word_tokens),
            message,
            call: (called + word_tokens).saturating_sub(plain + call_tokens),
            result: answered.saturating_sub(called),
        }
    }
}
