// Starts each part of the page.

import { startChat } from "./chat/chat.js";
import { startDashboard } from "./dashboard/dashboard.js";
import { startKeyDialog } from "./shell/key.js";
import { startMonitor } from "./shell/monitor.js";
import { startStatus } from "./shell/status.js";
import { startTheme } from "./shell/theme.js";
import { startViews } from "./shell/views.js";

startTheme();
startViews();
startKeyDialog();
startStatus();
startChat();
startDashboard();
startMonitor();
