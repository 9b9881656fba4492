// Each part of the page starts as it is imported. The views come before the chat takes the focus.

import "./shell/theme.js";
import "./shell/views.js";
import "./shell/status.js";
import "./chat/chat.js";
import "./dashboard/dashboard.js";
